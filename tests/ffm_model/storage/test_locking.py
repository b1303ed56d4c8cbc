import pytest
from werkzeug.wrappers import Response

from ffm_model.config.errors import FfmError
from ffm_model.storage import locking


@pytest.mark.parametrize("status", [500, 400])
def test_a_lock_survives_writes_that_land_but_report_failure(root, emulator, status):
    def lose_successful_writes(request, serve):
        response = serve()
        if request.method == "PUT" and response.status_code == 200:
            return Response(status=status)
        return response

    emulator.intercept = lose_successful_writes
    for _ in ("create", "replace"):
        with locking.lock_directory(f"{root}/run") as confirm:
            confirm()
            assert emulator.objects["run/.lock"].data
        assert not emulator.objects["run/.lock"].data


def test_the_loser_of_a_race_for_a_lock_leaves_it_alone(root, emulator):
    def write_first(request, serve):
        if request.method == "PUT":
            emulator.put_objects({"run/.lock": b"winner"})
        return serve()

    emulator.intercept = write_first
    with (
        pytest.raises(FfmError, match="Another run is writing"),
        locking.lock_directory(f"{root}/run"),
    ):
        pass
    assert emulator.objects["run/.lock"].data == b"winner"
