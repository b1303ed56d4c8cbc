"""`test_jobs.py` covers the loopback servers, and `test_bundles.py` the size sampling."""

import apache_beam as beam
from apache_beam.transforms import userstate

from pipelines.runtime.beam_internals import BeamOption, cache_signatures, get_beam_options


def test_beams_options_are_listed_with_their_forms():
    options = get_beam_options()
    assert options["--runner"] == BeamOption("runner", takes_value=True, is_list=False)
    assert options["--experiments"].is_list and not options["--streaming"].takes_value


def test_beam_reads_a_signature_once_and_still_finds_its_state(monkeypatch):
    total = userstate.BagStateSpec("total", beam.coders.VarIntCoder())
    param = beam.DoFn.StateParam(total)

    class Stateful(beam.DoFn):
        def process(self, element, state=param):
            yield element

    with cache_signatures():
        assert userstate.get_dofn_specs(beam.DoFn()) == (set(), set())
        assert userstate.get_dofn_specs(Stateful()) == ({total}, set())
        monkeypatch.delattr("apache_beam.transforms.core.get_signature")
        assert userstate.get_dofn_specs(Stateful()) == ({total}, set())
