"""Beam transforms for jobs whose elements are few and large.

Building, checking and starting a step takes Beam about 10 ms, so these use as few as they can.
"""

from typing import Any

import apache_beam as beam


class DistributeItems(beam.PTransform):
    """Flattens one list, and reshuffles its items across the workers."""

    def expand(self, lists: beam.PCollection) -> beam.PCollection:
        return (
            lists
            | "AddKeys"
            >> beam.FlatMap(lambda items: enumerate(items)).with_output_types(tuple[int, Any])
            | "Shuffle" >> beam.GroupByKey()
            | "DropKeys" >> beam.FlatMapTuple(lambda _, items: items)
        )


class CollectToList(beam.PTransform):
    """Returns one list of all the elements, in no particular order."""

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        impulse = elements.pipeline | beam.Impulse()
        return impulse | "ToList" >> beam.Map(
            lambda _, items: list(items), beam.pvalue.AsIter(elements)
        )
