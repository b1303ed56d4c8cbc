schema: schema.yaml
data: "{date}.csv"
store: store
window_days: 1
holdout: 0.3
settings: {k: 2, l2: 0.02, epochs: 3}
