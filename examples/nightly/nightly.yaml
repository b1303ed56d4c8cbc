# Relative paths start from this file. On Dataflow, data and store are gs:// paths.
schema: schema.yaml
data: logs/{date}/*.csv
store: models/clicks
window_days: 7
