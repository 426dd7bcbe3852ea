"""The MLflow `python_function` model. MLflow stores this file's source and runs it on load.

So it uses only public names, which later releases keep.
"""

import os
from typing import Any

from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

import embedforest


class EmbedForestModel(PythonModel):
    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        self.model = embedforest.load(context.artifacts["model"], state=os.environ.get("EMBEDFOREST_STATE"))

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]
        """Without annotations, since MLflow would validate the input against them."""
        return self.model.predict(model_input)


set_model(EmbedForestModel())
