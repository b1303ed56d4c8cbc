# Avazu's Click-Through Rate Prediction log. Its `id` column is unique in every row.
label: click
time: {column: hour, format: "%y%m%d%H"}
fields:
  hour_of_day: hour
  weekday: weekday
  device_id: {type: categorical, min_count: 10}
  device_ip: {type: categorical, hash_buckets: 1000000}
  C1: categorical
  banner_pos: categorical
  site_id: categorical
  site_domain: categorical
  site_category: categorical
  app_id: categorical
  app_domain: categorical
  app_category: categorical
  device_model: categorical
  device_type: categorical
  device_conn_type: categorical
  C14: categorical
  C15: categorical
  C16: categorical
  C17: categorical
  C18: categorical
  C19: categorical
  C20: categorical
  C21: categorical
