"""What a type checker is told about the functions that an application hands us.

Nothing here runs. `tests/test_typing.py` lists the mistakes that are caught, and the programs that
must pass.
"""

# mypy: disable-error-code="overload-cannot-match"

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Never, ParamSpec, Protocol, TypeAlias, TypeVar, TypeVarTuple, cast, overload

P = ParamSpec("P")
Ts = TypeVarTuple("Ts")
T = TypeVar("T")
A = TypeVar("A")
B = TypeVar("B")
A_contra = TypeVar("A_contra", contravariant=True)
B_contra = TypeVar("B_contra", contravariant=True)
Value_co = TypeVar("Value_co", covariant=True)
T_co = TypeVar("T_co", covariant=True)

Gives: TypeAlias = Awaitable[T | None] | T | None
"""From a `def` or an `async def`. None is allowed, as `ctx.complete` may have given the value."""
Arg: TypeAlias = A | Callable[[A], Never]
"""Just `A`. The union has mypy read the argument after the function, and so in its light."""
Later = Coroutine[Any, Any, T]
Undo: TypeAlias = Callable[[T], object] | None


class Thunk(Protocol[T_co]):
    """Takes nothing. Against a `Callable`, mypy would refuse `lambda i=i: ...`."""

    def __call__(self) -> T_co: ...


class Takes(Protocol[A_contra, T_co]):
    """Has a first argument of a known type, and any others."""

    def __call__(self, a: A_contra, /, *args: Any, **kwargs: Any) -> T_co: ...


class TakesTwo(Protocol[A_contra, B_contra, T_co]):
    """Has two first arguments of known types, and any others."""

    def __call__(self, a: A_contra, b: B_contra, /, *args: Any, **kwargs: Any) -> T_co: ...


class Handler(Protocol[A_contra, Value_co, P, T_co]):
    """Takes a state first and gives a value. `P` and `T_co` keep the function's own signature."""

    @overload
    def __call__(self, state: A_contra, /, *args: Any, **kwargs: Any) -> Gives[Value_co]: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...


class HandlerDecorator(Protocol[Value_co, A_contra]):
    """For a state and a result. The second form is for a state that is positional-only."""

    @overload
    def __call__(self, fn: Handler[Value_co, A_contra, P, T], /) -> Callable[P, T]: ...
    @overload
    def __call__(self, fn: Takes[Value_co, Gives[A_contra]], /) -> Callable[..., Any]: ...


class Publisher(Protocol[Value_co, P, T_co]):
    """Takes anything and gives a state."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Gives[Value_co]: ...


class AsyncStep(Protocol):
    """`Context.step`. No signature can put `repeat` among another function's keywords.

    So where both are given, only the first two positional arguments are checked. Nor are the
    keywords of a call with `model=`: SDKs overload such methods, and mypy then rejects valid calls.
    With `uses`, `max_attempts` or `undo`, only the value's type is known.
    """

    @overload
    def __call__(self, name: str, fn: Thunk[Awaitable[T]], /) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[[*Ts], Awaitable[T]], /, *args: *Ts, repeat: bool = True
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[..., Awaitable[T]], /, *, model: Any, **kwargs: Any
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[..., Awaitable[T]], /, *, repeat: bool, **kwargs: Any
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Takes[A, Awaitable[T]], a: Arg[A], /, *, repeat: bool, **kwargs: Any
    ) -> Later[T]: ...
    @overload
    def __call__(
        self,
        name: str,
        fn: TakesTwo[A, B, Awaitable[T]],
        a: Arg[A],
        b: Arg[B],
        /,
        *args: Any,
        repeat: bool,
        **kwargs: Any,
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[..., Awaitable[T]], /, *args: Any, uses: object, **kwargs: Any
    ) -> Later[T]: ...
    @overload
    def __call__(
        self,
        name: str,
        fn: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        undo: Undo[T],
        **kwargs: Any,
    ) -> Later[T]: ...
    @overload
    def __call__(
        self,
        name: str,
        fn: Callable[..., Awaitable[T]],
        /,
        *args: Any,
        max_attempts: int,
        **kwargs: Any,
    ) -> Later[T]: ...
    @overload
    def __call__(self, name: str, fn: Thunk[T], /) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[[*Ts], T], /, *args: *Ts, repeat: bool = True
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[..., T], /, *, model: Any, **kwargs: Any
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[..., T], /, *, repeat: bool, **kwargs: Any
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Takes[A, T], a: Arg[A], /, *, repeat: bool, **kwargs: Any
    ) -> Later[T]: ...
    @overload
    def __call__(
        self,
        name: str,
        fn: TakesTwo[A, B, T],
        a: Arg[A],
        b: Arg[B],
        /,
        *args: Any,
        repeat: bool,
        **kwargs: Any,
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[..., T], /, *args: Any, uses: object, **kwargs: Any
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[..., T], /, *args: Any, undo: Undo[T], **kwargs: Any
    ) -> Later[T]: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[..., T], /, *args: Any, max_attempts: int, **kwargs: Any
    ) -> Later[T]: ...


class SyncStep(Protocol):
    """`SyncContext.step`, checked in the same way."""

    @overload
    def __call__(self, name: str, fn: Thunk[T], /) -> T: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[[*Ts], T], /, *args: *Ts, repeat: bool = True
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def __call__(self, name: str, fn: Callable[..., T], /, *, model: Any, **kwargs: Any) -> T: ...
    @overload
    def __call__(self, name: str, fn: Callable[..., T], /, *, repeat: bool, **kwargs: Any) -> T: ...
    @overload
    def __call__(
        self, name: str, fn: Takes[A, T], a: Arg[A], /, *, repeat: bool, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self,
        name: str,
        fn: TakesTwo[A, B, T],
        a: Arg[A],
        b: Arg[B],
        /,
        *args: Any,
        repeat: bool,
        **kwargs: Any,
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[..., T], /, *args: Any, uses: object, **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[..., T], /, *args: Any, undo: Undo[T], **kwargs: Any
    ) -> T: ...
    @overload
    def __call__(
        self, name: str, fn: Callable[..., T], /, *args: Any, max_attempts: int, **kwargs: Any
    ) -> T: ...


def async_step(method: object) -> AsyncStep:
    return cast(AsyncStep, method)


def sync_step(method: object) -> SyncStep:
    return cast(SyncStep, method)
