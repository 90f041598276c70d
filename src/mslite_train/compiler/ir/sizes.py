"""Dynamic sizes: integer expressions of a model's named dimensions, such as `batch * ((time + 1) // 2)`.

A `Size` stands wherever a shape has an int, and arithmetic on it gives a `Size` again, or a plain int if the dimensions
cancel. Each dimension has an *example*, the size for which the model is being built. Code that needs an answer gets the
example's, and leaves a record of what it has assumed:

- `<`, `<=`, `>`, `>=`, truth and `is_equal` add a guard, unless the answer is the same at all sizes.
- `int(size)`, and so `range` and NumPy, adds a guard if the size takes few values, as `time % 2` does. Otherwise it
  raises StaticSizeError, and the model has to be built again with that dimension static.
- `==` assumes nothing: it is true only for sizes that are known to be equal. Use it to take a shortcut, and `is_equal`
  where both answers matter.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partialmethod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mslite_train.compiler.ir.scopes import current_layer
from mslite_train.errors import ModelError

if TYPE_CHECKING:
    _Integer = int  # So a shape is a tuple of ints for the type checker, as it is for the code that reads it.
else:
    _Integer = object

Binding: TypeAlias = Mapping[str, int]  # A size for each dimension, by name.
Relation: TypeAlias = Literal[">=", "==", "!="]
Monomial: TypeAlias = tuple["Factor", ...]  # A product, newest factor first. The empty one is the number 1.
Terms: TypeAlias = dict[Monomial, int]  # A polynomial: the coefficient of each monomial.

FUNCTIONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}
_MAX_ALTERNATIVES = 4  # How many minima and maxima a bound looks into. Each doubles the work.
_MAX_LENGTH = 2000  # The numbers and names in an expression. This bounds the work for a damaged file.
_is_analysis = ContextVar("is_analysis", default=False)


class StaticSizeError(BaseException):
    """The build cannot go on with these dimensions dynamic. The message is a clause that says why.

    It is no Exception, so that code which reports a damaged file or a failing loss lets it pass.
    """

    def __init__(self, names: Iterable[str], reason: str) -> None:
        super().__init__(reason)
        self.names = frozenset(names)


class TiedSizesError(BaseException):
    """Two dimensions have turned out to be one. The model has to be built again with one name for both."""

    def __init__(self, first: str, second: str) -> None:
        super().__init__(f"{first} == {second}")
        self.names = first, second


@dataclass(frozen=True, eq=False)
class Factor:
    """What is no sum or product: a dimension, whose `name` is set, or one of `FUNCTIONS` applied to two sizes."""

    serial: int
    example: int
    low: float
    high: float
    name: str = ""
    function: str = ""
    operands: tuple[int, ...] = ()

    @cached_property
    def length(self) -> int:
        return 1 + sum(x.length for x in self.operands if isinstance(x, Size))

    def __str__(self) -> str:
        if self.name:
            return self.name
        a, b = self.operands
        if self.function in ("min", "max"):
            return f"{self.function}({a}, {b})"
        return f"({_parenthesized(a)} {self.function} {_parenthesized(b)})"


class HasSizes:
    """The base of a dataclass that is an operator's attribute, and whose fields may hold sizes."""


class Guard(NamedTuple):
    """The assumption that `size` stands in that relation to zero."""

    size: Size
    relation: Relation

    def holds(self, binding: Binding) -> bool:
        return bool(RELATIONS[self.relation](bind(self.size, binding), 0))

    def __str__(self) -> str:
        left = self.size.dimensions.size_of({m: n for m, n in self.size.terms.items() if m and n > 0})
        right = left - self.size
        if isinstance(left, Size):
            return f"{left} {self.relation} {right}"
        constant = self.size.terms.get((), 0)
        return f"{right + constant} {self.relation.replace('>', '<')} {constant}"


class Dimensions:
    """The dynamic dimensions of one build of a model, and the guards that the build has left on them."""

    def __init__(self) -> None:
        self.examples: dict[str, int] = {}
        self.guards: dict[Guard, str] = {}  # Each with the layer that needs it.
        self.equal_pairs: set[frozenset[int]] = set()  # The ids of sizes that a guard has made equal.
        self._factors: dict[object, Factor] = {}
        self._sizes: dict[object, Size] = {}

    def __getitem__(self, name: str) -> Size:
        return self.add(name, self.examples[name])

    def add(self, name: str, example: int) -> Size:
        """Return the dimension of that name, which is at least 1. The first call creates it."""
        self.examples.setdefault(name, example)
        size = self._factor(name, example, 1, math.inf, name=name)
        assert isinstance(size, Size)
        return size

    def apply(self, function: str, a: int, b: int, low: float, high: float) -> int:
        """Return one of `FUNCTIONS` applied to `a` and `b`, which is known to lie from `low` to `high`."""
        example = FUNCTIONS[function](example_of(a), example_of(b))
        if low == high:
            return int(example)
        key = function, *(("size", id(x)) if isinstance(x, Size) else x for x in (a, b))
        return self._factor(key, example, low, high, function=function, operands=(a, b))

    def _factor(self, key: object, example: int, low: float, high: float, **fields: Any) -> int:
        if key not in self._factors:
            self._factors[key] = Factor(len(self._factors), example, low, high, **fields)
        return self.size_of({(self._factors[key],): 1})

    def size_of(self, terms: Terms) -> int:
        """Return the polynomial as an int, or else as its one `Size` object."""
        terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._sizes:
            self._sizes[key] = Size(self, dict(sorted(terms.items(), key=lambda term: _order(term[0]), reverse=True)))
        return self._sizes[key]

    @contextlib.contextmanager
    def temporary_guards(self) -> Iterator[None]:
        """Forget, at the end, the guards that are added inside. Only the values created there may rely on them."""
        guards, equal_pairs = dict(self.guards), set(self.equal_pairs)
        try:
            yield
        finally:
            self.guards, self.equal_pairs = guards, equal_pairs

    def assume(self, size: Size, relation: Relation) -> None:
        if _is_analysis.get():
            return
        guard = Guard(size, relation)
        if relation == ">=":  # Of two bounds on one expression, only the tighter is kept.
            for other in [other for other in self.guards if other.relation == ">="]:
                if lower_bound(size - other.size) >= 0:
                    return
                if lower_bound(other.size - size) >= 0:
                    del self.guards[other]
        self.guards.setdefault(guard, current_layer())


class Size(_Integer):
    """A polynomial of factors. Its `Dimensions` creates it, so that equal polynomials are one object."""

    __array_priority__ = 1  # A NumPy integer on the left then leaves the arithmetic to the methods below.

    def __init__(self, dimensions: Dimensions, terms: Terms) -> None:
        self.dimensions = dimensions
        self.terms = terms
        self.example: int = sum(n * math.prod(factor.example for factor in monomial) for monomial, n in terms.items())
        self.length: int = sum(1 + sum(factor.length for factor in monomial) for monomial in terms)
        if self.length > _MAX_LENGTH:
            raise ModelError(f"it computes a size from more than {_MAX_LENGTH} numbers")
        self._products: dict[object, int] = {}  # Shapes are multiplied out all the time.

    @cached_property
    def low(self) -> float:
        return _lower_bound(self, _MAX_ALTERNATIVES)

    @cached_property
    def factor(self) -> Factor | None:
        """The factor that this size consists of, if it is only that."""
        (monomial, coefficient), *others = self.terms.items()
        return monomial[0] if len(monomial) == 1 and coefficient == 1 and not others else None

    @cached_property
    def names(self) -> frozenset[str]:
        """The dimensions that it depends on."""
        factors = {factor for monomial in self.terms for factor in monomial}
        inner = (x.names for factor in factors for x in factor.operands if isinstance(x, Size))
        return frozenset(factor.name for factor in factors if factor.name).union(*inner)

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in self.terms.items():
            factors = [str(factor) for factor in reversed(monomial)]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
        return text[3:] if text.startswith(" + ") else "-" + text[3:]

    def __hash__(self) -> int:
        return hash(self.example)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        return isinstance(other, Size) and frozenset((id(self), id(other))) in self.dimensions.equal_pairs

    def __index__(self) -> int:
        if _is_analysis.get():
            return self.example
        if lower_bound(-self) == -math.inf or self.low == -math.inf:
            layer = f"its layer {current_layer()!r}" if current_layer() else "it"
            raise StaticSizeError(self.names, f"{layer} is built for one value of {self}")
        is_equal(self, self.example)
        return self.example

    def __int__(self) -> int:
        return self.__index__()

    def __float__(self) -> float:
        return float(self.__index__())

    def __bool__(self) -> bool:
        return self.low > 0 or not is_equal(self, 0)

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return larger(self, -self)

    def _operate(self, name: str, reflected: bool, other: Any) -> Any:
        """Apply an operator. Anything but an integer is left to its own type, or gets this size as a float."""
        if isinstance(other, np.integer | np.bool_):
            other = other.item()
        if isinstance(other, float | np.floating) and name not in _COMPARISONS:
            a, b = (other, float(self)) if reflected else (float(self), other)
            return getattr(operator, name)(a, b)
        if not isinstance(other, int | Size | float | np.floating):
            return NotImplemented
        return _OPERATIONS[name](other, self) if reflected else _OPERATIONS[name](self, other)

    if not TYPE_CHECKING:
        __add__ = __radd__ = partialmethod(_operate, "add", False)
        __sub__ = partialmethod(_operate, "sub", False)
        __rsub__ = partialmethod(_operate, "sub", True)
        __floordiv__ = partialmethod(_operate, "floordiv", False)
        __rfloordiv__ = partialmethod(_operate, "floordiv", True)
        __mod__ = partialmethod(_operate, "mod", False)
        __rmod__ = partialmethod(_operate, "mod", True)
        __truediv__ = partialmethod(_operate, "truediv", False)
        __rtruediv__ = partialmethod(_operate, "truediv", True)
        __pow__ = partialmethod(_operate, "pow", False)
        __ge__ = partialmethod(_operate, "ge", False)
        __le__ = partialmethod(_operate, "ge", True)
        __gt__ = partialmethod(_operate, "gt", False)
        __lt__ = partialmethod(_operate, "gt", True)

        def __mul__(self, other):
            if type(other) not in (int, Size):
                return self._operate("mul", False, other)
            key = other if type(other) is int else (id(other),)
            if key not in self._products:
                self._products[key] = _multiply(self, other)
            return self._products[key]

        __rmul__ = __mul__


@contextlib.contextmanager
def analysis() -> Iterator[None]:
    """Answer all questions by the examples, and record nothing. It also works as a decorator.

    This is for code that only finds out what a graph means, such as which axis holds the classes. That is the same at
    all sizes. No value that is created inside may become part of a graph.
    """
    token = _is_analysis.set(True)
    try:
        yield
    finally:
        _is_analysis.reset(token)


def is_dynamic(item: object) -> bool:
    """Whether `item` is a `Size`, or a tuple, a list or a `HasSizes` that has one at any depth."""
    if isinstance(item, tuple | list):
        return any(map(is_dynamic, item))
    return is_dynamic(list(vars(item).values())) if isinstance(item, HasSizes) else isinstance(item, Size)


def map_sizes(function: Callable[[int], int], item: Any) -> Any:
    """Return `item` with the function applied to each `Size` that `is_dynamic` would find in it."""
    if isinstance(item, tuple | list):
        return type(item)(map_sizes(function, part) for part in item)
    if isinstance(item, HasSizes):
        return type(item)(*(map_sizes(function, part) for part in vars(item).values()))
    return function(item) if isinstance(item, Size) else item


def example_of(size: int) -> int:
    """Return the size's value in this build, and assume nothing. Use it only where no result depends on it."""
    return size.example if isinstance(size, Size) else size


def examples_of(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(example_of, shape))


def bind(size: int, binding: Binding) -> int:
    """Return the size with the dimensions in `binding` replaced, by ints or by other sizes."""
    if not isinstance(size, Size):
        return size

    def value_of(factor: Factor) -> int:
        if factor.name:
            return binding[factor.name] if factor.name in binding else size.dimensions[factor.name]
        return apply_function(factor.function, *(bind(x, binding) for x in factor.operands))

    return sum(coefficient * math.prod(map(value_of, monomial)) for monomial, coefficient in size.terms.items())


def apply_function(function: str, a: int, b: int) -> int:
    """Apply one of `FUNCTIONS` to ints or sizes, and assume nothing."""
    return {"min": smaller, "max": larger}.get(function, FUNCTIONS[function])(a, b)


def lower_bound(size: int) -> float:
    """Return a number that the size is never below, whatever the dimensions are."""
    return size.low if isinstance(size, Size) else size


def upper_bound(size: int) -> float:
    return -lower_bound(-size)


def interval_of(size: int, largest: Binding | None = None) -> tuple[int, int]:
    """Return bounds on the size, while each dimension goes from 1 to its entry in `largest`, or else to its example."""
    if not isinstance(size, Size):
        return size, size
    low = high = 0
    for monomial, coefficient in size.terms.items():
        corners = [coefficient]
        for factor in monomial:
            corners = [m * n for m in (min(corners), max(corners)) for n in _interval_of_factor(factor, largest)]
        low += min(corners)
        high += max(corners)
    return int(max(low, size.low)), int(min(high, upper_bound(size)))


def _interval_of_factor(factor: Factor, largest: Binding | None) -> tuple[int, int]:
    if factor.name:
        return 1, (largest or {}).get(factor.name, factor.example)
    a, b = (interval_of(x, largest) for x in factor.operands)
    if factor.function in ("//", "%"):  # A divisor is positive.
        b = max(b[0], 1), max(b[1], 1)
    if factor.function == "%":
        return 0, b[1] - 1
    corners = [FUNCTIONS[factor.function](m, n) for m in a for n in b]
    return min(corners), max(corners)


def is_equal(a: int, b: int) -> bool:
    """Whether two sizes are equal in this build. It adds a guard, unless the answer is the same at all sizes."""
    if a == b:
        return True
    difference = a - b
    if not isinstance(difference, Size) or difference.low > 0 or upper_bound(difference) < 0:
        return False
    dimensions = difference.dimensions
    if difference.example:
        if difference.low == 0 or upper_bound(difference) == 0:  # Then it is a bound, which other guards may imply.
            _is_at_least(difference if difference.low == 0 else -difference, 1)
        else:
            dimensions.assume(difference, "!=")
        return False
    if _is_analysis.get():
        return True
    names = [x.factor.name for x in (a, b) if isinstance(x, Size) and x.factor and x.factor.name]
    if len(names) == 2:
        raise TiedSizesError(*names)
    if len(difference.terms.keys() - {()}) == 1 and _is_multiple_of_dimension(difference):
        raise StaticSizeError(difference.names, f"its layer {current_layer()!r} needs {a} to be {b}")
    dimensions.assume(difference, "==")
    dimensions.equal_pairs.add(frozenset((id(a), id(b))))
    return True


def are_equal(a: Iterable[int], b: Iterable[int]) -> bool:
    """Whether two shapes are equal in this build. Only a true answer adds guards, so refuse on a false one."""
    a, b = tuple(a), tuple(b)
    return a == b or (examples_of(a) == examples_of(b) and all(map(is_equal, a, b)))


def smaller(a: int, b: int) -> int:
    """Return the minimum as a size. Python's `min` would add a guard."""
    if lower_bound(b - a) >= 0:
        return a
    if lower_bound(a - b) >= 0:
        return b
    low, high = min(lower_bound(a), lower_bound(b)), min(upper_bound(a), upper_bound(b))
    return _dimensions_of(a, b).apply("min", *_in_order(a, b), low, high)


def larger(a: int, b: int) -> int:
    """Return the maximum as a size. Python's `max` would add a guard."""
    if lower_bound(a - b) >= 0:
        return a
    if lower_bound(b - a) >= 0:
        return b
    low, high = max(lower_bound(a), lower_bound(b)), max(upper_bound(a), upper_bound(b))
    return _dimensions_of(a, b).apply("max", *_in_order(a, b), low, high)


def ceil_divide(a: int, b: int) -> int:
    """Divide by a positive size, and round up."""
    return (a + b - 1) // b


def exact_quotient(a: int, b: int) -> int | None:
    """Return `a / b` if that is an integer at all sizes because `b` is a factor of `a`, and otherwise None."""
    if not isinstance(a, Size) and not isinstance(b, Size):
        return a // b if b and a % b == 0 else None
    if a == b:
        return 1
    if b == 0:
        return None
    # This is the long division of polynomials, by their leading terms.
    leading, leading_coefficient = next(iter(_terms_of(b).items()))
    quotient = 0
    rest = a
    while rest != 0:
        monomial, coefficient = next(iter(_terms_of(rest).items()))
        factors = Counter(monomial)
        factors.subtract(leading)
        if coefficient % leading_coefficient or min(factors.values(), default=0) < 0:
            return None
        term = _dimensions_of(a, b).size_of({_monomial(factors.elements()): coefficient // leading_coefficient})
        quotient += term
        rest -= term * b
    return quotient


def _is_multiple_of_dimension(size: Size) -> bool:
    monomial = next(iter(size.terms))
    return all(factor.name for factor in monomial)


def _in_order(a: int, b: int) -> tuple[int, int]:
    return (a, b) if str(a) < str(b) else (b, a)


def _parenthesized(size: int) -> str:
    return f"({size})" if isinstance(size, Size) and not size.factor else str(size)


def _dimensions_of(*sizes: int) -> Dimensions:
    return next(size.dimensions for size in sizes if isinstance(size, Size))


def _terms_of(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def _monomial(factors: Iterable[Factor]) -> Monomial:
    return tuple(sorted(factors, key=lambda factor: -factor.serial))


def _order(monomial: Monomial) -> tuple[int, ...]:
    return len(monomial), *(factor.serial for factor in monomial)


def _add(a: int, b: int) -> int:
    terms = Counter(_terms_of(a))
    terms.update(_terms_of(b))
    return _dimensions_of(a, b).size_of(terms)


def _multiply(a: int, b: int) -> int:
    terms: Counter[Monomial] = Counter()
    for left, m in _terms_of(a).items():
        for right, n in _terms_of(b).items():
            terms[_monomial(left + right)] += m * n
    return _dimensions_of(a, b).size_of(terms)


def _split_multiples(size: Size, divisor: int) -> tuple[int, int]:
    """Return `q` and `r` with `size = divisor * q + r`, where `q` takes the terms that `divisor` divides."""
    multiples = {monomial: n // divisor for monomial, n in size.terms.items() if n % divisor == 0 or not monomial}
    quotient = size.dimensions.size_of(multiples)
    return quotient, size - quotient * divisor


def _floor_divide(a: int, b: int) -> int:
    exact = exact_quotient(a, b)
    if exact is not None:
        return exact
    if b < 0:
        return (-a) // (-b)
    if isinstance(b, Size) or not isinstance(a, Size):
        if not b:
            raise ZeroDivisionError
        return _dimensions_of(a, b).apply("//", a, b, min(lower_bound(a), 0), max(upper_bound(a), 0))
    quotient, rest = _split_multiples(a, b)
    if not isinstance(rest, Size):
        return quotient
    common = math.gcd(b, *(n for monomial, n in rest.terms.items() if monomial))
    if 1 < common < b:
        return quotient + rest // common // (b // common)
    constant = rest.terms.get((), 0)
    inner = rest - constant
    if isinstance(inner, Size) and inner.factor and inner.factor.function == "//":
        numerator, divisor = inner.factor.operands
        if not isinstance(divisor, Size):  # Two strides in a row are one.
            return quotient + (numerator + constant * divisor) // (divisor * b)
    low, high = (bound if math.isinf(bound) else bound // b for bound in (rest.low, upper_bound(rest)))
    return quotient + rest.dimensions.apply("//", rest, b, low, high)


def _modulo(a: int, b: int) -> int:
    if exact_quotient(a, b) is not None:
        return 0
    if b < 0:
        return -((-a) % (-b))
    if isinstance(a, Size) and not isinstance(b, Size):
        _, a = _split_multiples(a, b)
        if not isinstance(a, Size):
            return a
    if lower_bound(a) >= 0 and lower_bound(b - a) > 0:
        return a
    return _dimensions_of(a, b).apply("%", a, b, 0, upper_bound(b) - 1)


def _is_at_least(a: Any, b: Any) -> bool:
    """Whether `a >= b` in this build, with a guard if need be. One of them may be a float."""
    if not isinstance(a, Size | int):
        return bool(a > 0) if math.isinf(a) else _is_at_least(math.floor(a), b)
    if not isinstance(b, Size | int):
        return bool(b < 0) if math.isinf(b) else _is_at_least(a, math.ceil(b))
    difference = a - b
    answer = example_of(difference) >= 0
    assumed = difference if answer else -difference - 1
    if isinstance(assumed, Size) and assumed.low < 0:
        assumed.dimensions.assume(assumed, ">=")
    return answer


def _lower_bound(size: int, alternatives: int) -> float:
    """Bound each term on its own. If that gives none, replace the newest function by a bound in its operands."""
    if not isinstance(size, Size):
        return size
    bound = sum(_term_lower_bound(monomial, coefficient) for monomial, coefficient in size.terms.items())
    functions = [monomial[0] for monomial in size.terms if len(monomial) == 1 and monomial[0].function]
    if not functions or len(size.terms.keys() - {()}) == 1:
        return bound
    factor = functions[0]
    coefficient = size.terms[(factor,)]
    rest = size.dimensions.size_of({**size.terms, (factor,): 0})
    a, b = factor.operands
    if factor.function == "//" and not isinstance(b, Size):
        rounding = b - 1 if coefficient > 0 else 0
        scaled = _lower_bound(rest * b + (a - rounding) * coefficient, alternatives)
        return bound if math.isinf(scaled) else max(bound, math.ceil(scaled / b))
    if factor.function in ("min", "max") and alternatives:
        either = [_lower_bound(rest + x * coefficient, alternatives - 1) for x in (a, b)]
        holds_for_both = (factor.function == "max") == (coefficient > 0)
        return max(bound, max(either) if holds_for_both else min(either))
    return bound


def _term_lower_bound(monomial: Monomial, coefficient: int) -> float:
    low = high = float(coefficient)
    for factor in monomial:
        corners = [m * n if m and n else 0 for m in (low, high) for n in (factor.low, factor.high)]
        low, high = min(corners), max(corners)
    return low


_COMPARISONS = ("ge", "gt")
_OPERATIONS: Mapping[str, Callable[[Any, Any], Any]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, b * -1),
    "mul": _multiply,
    "floordiv": _floor_divide,
    "mod": _modulo,
    "truediv": lambda a, b: int(a) / int(b),
    "pow": lambda a, b: math.prod([a] * b) if b >= 0 else int(a) ** b,
    "ge": _is_at_least,
    "gt": lambda a, b: not _is_at_least(b, a),
}
