"""An Airflow 3 DAG that retrains each night on the day that has just ended.

ffm has an environment of its own, so its libraries cannot clash with Airflow's.
"""

import datetime
import re
from typing import Any

from airflow.exceptions import AirflowException, AirflowFailException
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG
from airflow.timetables.trigger import CronTriggerTimetable


class Retrain(BashOperator):
    """Does not retry a refused candidate (3) or a bad day (4), which need a person."""

    def execute(self, context: Any) -> Any:
        try:
            return super().execute(context)
        except AirflowException as error:
            if re.search(r"exit code [34]\b", str(error)):
                raise AirflowFailException(str(error)) from error
            raise


with DAG(
    "ffm_retrain",
    schedule=CronTriggerTimetable("0 3 * * *", timezone="UTC"),
    start_date=datetime.datetime(2027, 1, 1, tzinfo=datetime.UTC),
    catchup=False,
    max_active_runs=1,
) as dag:
    Retrain(
        task_id="retrain",
        bash_command='"$FFM" retrain --config "$CONFIG" --date "$DAY"',
        env={
            "FFM": "{{ var.value.get('ffm_command', '/opt/ffm/.venv/bin/ffm') }}",
            "CONFIG": "{{ var.value.get('ffm_config', '/srv/clicks/nightly.yaml') }}",
            # A manual run has no logical date, but every run has this.
            "DAY": "{{ (dag_run.run_after - macros.timedelta(days=1)) | ds }}",
        },
        append_env=True,
        retries=2,
        retry_delay=datetime.timedelta(hours=1),
    )
