"""The replay on real Ray workers."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from embedforest import StaleHistoryWarning
from embedforest.commands.predict import predict_files
from embedforest.runtime.run import Run, open_executor
from embedforest.stages.prepare import prepare
from embedforest.training.checks import check_pipeline
from tests.history.conftest import assert_same_features, card_pipeline, plain_features, stored_rows


@pytest.mark.soak
def test_two_workers_give_training_rows_and_scored_files_their_history(cards, expected, tmp_path):
    folder, _, known, _ = cards
    pipeline, files, inputs = check_pipeline(card_pipeline(folder / "log/known.parquet"))
    arguments = str(folder / "out/model"), str(folder / "log/later.parquet"), str(tmp_path / "scores.parquet")
    with open_executor(2) as executor:
        prepared = prepare(Run(pipeline, str(tmp_path / "out"), executor), inputs, files)
        with pytest.warns(StaleHistoryWarning):
            predict_files(*arguments, workers=2)
        predict_files(*arguments, workers=2, history=str(folder / "log"))
    places, found = stored_rows(prepared, known)
    assert_same_features(found[::40], plain_features(known, known.take(places[::40]), inputs.history_rule))
    np.testing.assert_allclose(pq.read_table(arguments[-1])["prediction"], expected, rtol=1e-9)
