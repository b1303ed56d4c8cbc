"""Scheduled retraining on a rolling window.

The *champion* is the served model. A run trains a *challenger* and, where it has one, a *baseline*
on the same rows, and publishes the best that passes the gate. `run.py` has the steps:

    Plan      retrain.py, window.py, plan.py
    Read      reader.py, sampling.py, columns.py, delays.py
    Validate  validator.py, quarantine.py; data_checks.py decides
    Train     candidates.py, builder.py, warm_start.py, export_check.py
    Select    selection.py; gate.py decides
    Publish   record.py, store.py, report.py

`data_checks.py` and `gate.py` are plain functions of the statistics that `scores.py`,
`label_statistics.py`, `field_statistics.py` and `importance.py` compute.
"""
