# A template for a sponsored-search log on a Ray cluster. Point data.train at your own log.
name: search-clicks
task: binary
data:
  train: s3://logs/clicks/
  label: click
  time: shown_at
  label_delay: PT1H
features:
  text: [query, keyword, title]
  category: [match_type, campaign_id]
  numeric: [bid, quality]
  timestamp: [shown_at]
network: {workers: 16}
forest: {engine: lightgbm, workers: 8}
