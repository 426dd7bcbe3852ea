# Avazu's mobile-advertising log, as published: CSV with a header, plain or gzipped.
# embedforest train pipelines/avazu.yaml --out runs/avazu --set data.train=path/to/train.gz
# On the whole log, add --set data.time=hour to hold out its last hours. A sample of its first rows has only one hour.
name: avazu
data:
  train: ../data/avazu/train.gz
  label: click
  time_format: "%y%m%d%H"
features:
  # These are codes, even where they look like numbers. The column `id` differs in every row, and is left out.
  category: [C1, banner_pos, site_id, site_domain, site_category, app_id, app_domain, app_category, device_id,
             device_ip, device_model, device_type, device_conn_type, C14, C15, C16, C17, C18, C19,
             C20, C21]
  timestamp: [hour]
