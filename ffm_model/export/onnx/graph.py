"""A builder of ONNX graphs, whose symbolic tensors have NumPy's operators."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper, numpy_helper

ML_DOMAIN = "ai.onnx.ml"
STRING = np.dtype(object)

_ML_OPERATORS = ("LabelEncoder", "TreeEnsemble")
# Every other operator returns the type of its first input, unless its caller gives a `dtype`.
_OUTPUT_DTYPES: dict[str, type] = {
    **dict.fromkeys(("Equal", "Less", "GreaterOrEqual", "IsNaN", "RegexFullMatch"), bool),
    **dict.fromkeys(("Shape", "NonZero"), np.int64),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. A constant operand of its operators is converted to its `dtype`."""

    graph: "Graph"
    name: str
    dtype: np.dtype

    def apply(self, op_type: str, *inputs: Any, **attributes: Any) -> "Tensor":
        """Returns the output of a node whose first input is this tensor."""
        return self.graph.add_node(op_type, self, *inputs, **attributes)

    def combine(self, op_type: str, *operands: Any) -> "Tensor":
        """As `apply`, for an element-wise operator whose operands have one type."""
        return self.apply(op_type, *(self.graph.to_tensor(x, self.dtype) for x in operands))

    def __add__(self, other: Any) -> "Tensor":
        return self.combine("StringConcat" if self.dtype == STRING else "Add", other)

    def __sub__(self, other: Any) -> "Tensor":
        return self.combine("Sub", other)

    def __mul__(self, other: Any) -> "Tensor":
        return self.combine("Mul", other)

    def __truediv__(self, other: Any) -> "Tensor":
        return self.combine("Div", other)

    def __floordiv__(self, other: Any) -> "Tensor":
        """Is defined only for floats, as is `%`."""
        return (self / other).apply("Floor")

    def __mod__(self, other: Any) -> "Tensor":
        return self - self // other * other

    def __matmul__(self, other: Any) -> "Tensor":
        return self.combine("MatMul", other)

    def __lt__(self, other: Any) -> "Tensor":
        return self.combine("Less", other)

    def __ge__(self, other: Any) -> "Tensor":
        return self.combine("GreaterOrEqual", other)

    def __and__(self, other: Any) -> "Tensor":
        return self.combine("And", other)

    def __or__(self, other: Any) -> "Tensor":
        return self.combine("Or", other)

    def __invert__(self) -> "Tensor":
        return self.apply("Not")

    def equals(self, other: Any) -> "Tensor":
        """Compares element-wise."""
        return self.combine("Equal", other)

    def matches(self, pattern: str) -> "Tensor":
        """Returns whether the RE2 `pattern` matches the whole of each string."""
        return self.apply("RegexFullMatch", pattern=pattern)

    def replace(self, mask: "Tensor", replacement: Any) -> "Tensor":
        """Returns this tensor, with `replacement` where `mask` is true."""
        return mask.apply(
            "Where", self.graph.to_tensor(replacement, self.dtype), self, dtype=self.dtype
        )

    def cast(self, dtype: npt.DTypeLike) -> "Tensor":
        """Converts the element type."""
        if np.dtype(dtype) == self.dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=_get_element_type(dtype))

    def take(self, indices: Any, axis: int = 0) -> "Tensor":
        """As `np.take`."""
        return self.apply("Gather", indices, axis=axis)

    def reshape(self, shape: Any) -> "Tensor":
        """As `np.reshape`, except that a size of 0 keeps that axis as it is."""
        return self.apply("Reshape", shape)

    def expand_dims(self, axis: int) -> "Tensor":
        """Inserts an axis of size 1."""
        return self.apply("Unsqueeze", [axis])

    def sum(self, *axes: int, keepdims: bool = False) -> "Tensor":
        """Sums over `axes`."""
        return self.apply("ReduceSum", axes, keepdims=int(keepdims))

    def any(self, *axes: int, keepdims: bool = False) -> "Tensor":
        """Returns whether any element is true along `axes`, which default to all."""
        inputs = [axes] if axes else []
        # ONNX Runtime cannot reduce an empty tensor of booleans.
        return self.cast(np.uint8).apply("ReduceMax", *inputs, keepdims=int(keepdims)).cast(bool)

    def look_up(self, keys: np.ndarray, values: npt.ArrayLike, default: int) -> "Tensor":
        """Maps each element to the int64 value of its key in a hash table, or to `default`."""
        if not len(keys):
            return self.graph.fill(self.apply("Shape"), default)
        if self.dtype == STRING:
            key_attribute = {"keys_strings": keys.tolist()}
        else:
            key_attribute = {"keys_tensor": numpy_helper.from_array(keys.astype(self.dtype))}
        return self.apply(
            "LabelEncoder",
            dtype=np.int64,
            values_tensor=numpy_helper.from_array(np.asarray(values, np.int64)),
            default_tensor=numpy_helper.from_array(np.array([default], np.int64)),
            **key_attribute,
        )


class Graph:
    """Collects nodes. Those added by the body of a branch or a loop go to its subgraph.

    Attributes:
        proto: The main graph, without `weights`.
        weights: The arrays that may be stored as external data, by name.
    """

    def __init__(self) -> None:
        self.proto = onnx.GraphProto(name="ffm")
        self.weights: dict[str, np.ndarray] = {}
        self._scope = self.proto
        self._name_counter = itertools.count()

    def add_input(self, name: str, dtype: npt.DTypeLike) -> Tensor:
        """Adds a [batch] input."""
        tensor = Tensor(self, name, np.dtype(dtype))
        self.proto.input.append(_describe_tensor(tensor, ["batch"]))
        return tensor

    def add_output(self, name: str, tensor: Tensor) -> None:
        """Adds a [batch] output."""
        self.proto.node.append(helper.make_node("Identity", [tensor.name], [name]))
        self.proto.output.append(_describe_tensor(Tensor(self, name, tensor.dtype), ["batch"]))

    def add_weight(self, array: np.ndarray) -> Tensor:
        """Adds a numeric constant that may be large."""
        tensor = self._create_tensor(array.dtype)
        self.weights[tensor.name] = np.ascontiguousarray(array)
        return tensor

    def to_tensor(self, value: Any, dtype: npt.DTypeLike | None = None) -> Tensor:
        """Returns a tensor as it is, and adds any other value as a constant."""
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, dtype)
        if array.dtype.kind == "U":
            array = np.asarray(value, STRING)
        tensor = self._create_tensor(array.dtype)
        self._scope.initializer.append(numpy_helper.from_array(array, tensor.name))
        return tensor

    def add_node(
        self, op_type: str, *inputs: Any, dtype: npt.DTypeLike | None = None, **attributes: Any
    ) -> Tensor:
        """Adds a node that has one output."""
        tensors = list(map(self.to_tensor, inputs))
        if dtype is None:
            dtype = _OUTPUT_DTYPES.get(op_type, tensors[0].dtype)
        return self.add_multi_output_node(op_type, tensors, [dtype], **attributes)[0]

    def add_multi_output_node(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        dtypes: Sequence[npt.DTypeLike],
        **attributes: Any,
    ) -> list[Tensor]:
        """Adds a node with an output of each of `dtypes`. None stands for an omitted input."""
        outputs = list(map(self._create_tensor, dtypes))
        node = helper.make_node(
            op_type,
            [tensor.name if tensor else "" for tensor in inputs],
            [tensor.name for tensor in outputs],
            domain=ML_DOMAIN if op_type in _ML_OPERATORS else None,
            **attributes,
        )
        self._scope.node.append(node)
        return outputs

    def fill(self, shape: Tensor, value: Any) -> Tensor:
        """Returns a tensor of `shape` whose elements are all `value`."""
        return self.add_node("Expand", value, shape)

    def concatenate(self, tensors: Sequence[Tensor], axis: int = 1) -> Tensor:
        """As `np.concatenate`."""
        return self.add_node("Concat", *tensors, axis=axis) if len(tensors) > 1 else tensors[0]

    def stack(self, columns: Sequence[Tensor]) -> Tensor:
        """Stacks [batch] tensors to [batch, len(columns)]. It fails if their lengths differ."""
        sequence = self.add_node("SequenceConstruct", *columns)
        return sequence.apply("ConcatFromSequence", axis=1, new_axis=1)

    def add_branch(
        self, condition: Tensor, compute: Callable[[], Tensor], default: Tensor
    ) -> Tensor:
        """Returns `compute()` if the scalar `condition` is true, and otherwise `default`."""
        with self._open_subgraph() as then_branch:
            self._set_subgraph_outputs([compute()])
        with self._open_subgraph() as else_branch:
            self._set_subgraph_outputs([default])
        return condition.apply(
            "If", dtype=default.dtype, then_branch=then_branch, else_branch=else_branch
        )

    def add_while_loop(
        self,
        condition: Callable[..., Tensor],
        step: Callable[..., Sequence[Tensor]],
        state: Sequence[Tensor],
    ) -> list[Tensor]:
        """Sets `state` to `step(*state)` while the scalar `condition(*state)` is true."""
        dtypes = [tensor.dtype for tensor in state]
        with self._open_subgraph() as body:
            _, _, *current_state = self._add_loop_inputs(dtypes)
            next_state = step(*current_state)
            self._set_subgraph_outputs([condition(*next_state), *next_state])
        inputs = [None, condition(*state), *state]
        return self.add_multi_output_node("Loop", inputs, dtypes, body=body)

    def map_chunks(
        self, score: Callable[[Callable[[Tensor], Tensor]], Tensor], rows: Tensor, chunk_size: int
    ) -> Tensor:
        """Returns one float32 for each of `rows` [batch, ...], computed `chunk_size` at a time.

        `score` takes a function that slices any [batch, ...] tensor, and returns a [chunk] tensor.
        """
        row_count = rows.apply("Shape", end=1)
        with self._open_subgraph() as body:
            index, condition = self._add_loop_inputs([])
            start = index * [chunk_size]
            stop = start + chunk_size
            scores = score(lambda tensor: tensor.apply("Slice", start, stop))
            # A loop stacks its iterations' outputs, so the last is padded to the same size.
            padded = self.concatenate([scores, self.to_tensor([0] * chunk_size, np.float32)], 0)
            self._set_subgraph_outputs([condition, padded.apply("Slice", [0], [chunk_size])])
        chunk_count = (row_count + (chunk_size - 1)) / chunk_size
        inputs = [chunk_count, self.to_tensor(True)]
        [chunks] = self.add_multi_output_node("Loop", inputs, [np.float32], body=body)
        return chunks.reshape([-1]).apply("Slice", [0], row_count)

    def _create_tensor(self, dtype: npt.DTypeLike) -> Tensor:
        # No input's name starts with an underscore.
        return Tensor(self, f"_{next(self._name_counter)}", np.dtype(dtype))

    @contextlib.contextmanager
    def _open_subgraph(self) -> Iterator[onnx.GraphProto]:
        parent = self._scope
        self._scope = onnx.GraphProto(name=f"_{next(self._name_counter)}")
        yield self._scope
        self._scope = parent

    def _add_loop_inputs(self, state_dtypes: Sequence[npt.DTypeLike]) -> list[Tensor]:
        """Returns a loop body's iteration index, its condition and its state."""
        index, condition = map(self._create_tensor, (np.int64, bool))
        state = list(map(self._create_tensor, state_dtypes))
        self._scope.input.extend(_describe_tensor(tensor, []) for tensor in (index, condition))
        self._scope.input.extend(map(_describe_tensor, state))
        return [index, condition, *state]

    def _set_subgraph_outputs(self, tensors: Sequence[Tensor]) -> None:
        # An output must come from a node of the subgraph itself.
        self._scope.output.extend(_describe_tensor(tensor.apply("Identity")) for tensor in tensors)


def _get_element_type(dtype: npt.DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _describe_tensor(tensor: Tensor, shape: Sequence[str] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, _get_element_type(tensor.dtype), shape)
