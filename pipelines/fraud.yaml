# TalkingData's ad-fraud log (Kaggle), as published: did a click lead to a download? About 1 in 400 does.
# embedforest train pipelines/fraud.yaml --out runs/fraud --set data.train=path/to/train.csv
# attributed_time is known only after the label, so it is no feature. The newest rows validate and test.
name: fraud
data:
  train: ../data/talkingdata/train.csv
  label: is_attributed
  time: click_time
features:
  category: [ip, app, device, os, channel]
  timestamp: [click_time]
