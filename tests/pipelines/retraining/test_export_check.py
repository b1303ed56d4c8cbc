from ffm_model import load
from ffm_model.decoding.decode import decode_block
from ffm_model.decoding.frames import read_rows
from pipelines.retraining.export_check import find_signature_mismatch
from tests.helpers import make_mixed_rows


def test_a_signature_that_disagrees_with_the_kernel_is_reported(mixed_run):
    predictor = load(mixed_run)
    request = predictor.decode_options
    block = decode_block(
        read_rows(make_mixed_rows(30, seed=2), request.selection, None), request
    ).block
    assert find_signature_mismatch(predictor, block) is None

    score_rows = predictor.score
    predictor.score = lambda rows: score_rows(rows) + 0.1

    assert "signature's scores differ" in find_signature_mismatch(predictor, block)
