"""What remote functions and actor methods have in common: `.remote()`."""

from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, TypeVar, overload

from skate.api import session
from skate.api.signatures import Signature
from skate.runtime import current
from skate.runtime.calls import Callee
from skate.runtime.core import Core
from skate.runtime.object_ref import ObjectRef

P = ParamSpec("P")
# What `.remote()` returns.
R_co = TypeVar("R_co", covariant=True)

_OF_THIS_PROCESS = ("_scope", "_callee", "remote")


class RemoteCallable(Generic[P, R_co]):
    _name: str
    _signature: Signature
    # Worked out on the first call in each scope.
    _scope: object = None
    _callee: Callee

    def _prepare(self, core: Core) -> Callee:
        raise NotImplementedError

    if TYPE_CHECKING:
        # A reference may stand for any argument, which a signature alone cannot express.
        @overload
        def remote(self, /, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
        @overload
        def remote(self, a: ObjectRef[Any], /, *args: Any, **kwargs: Any) -> R_co: ...
        @overload
        def remote(self, a: Any, b: ObjectRef[Any], /, *args: Any, **kwargs: Any) -> R_co: ...
        @overload
        def remote(
            self, a: Any, b: Any, c: ObjectRef[Any], /, *args: Any, **kwargs: Any
        ) -> R_co: ...
        @overload
        def remote(
            self, a: Any, b: Any, c: Any, d: ObjectRef[Any], /, *args: Any, **kwargs: Any
        ) -> R_co: ...
        def remote(self, /, *args: Any, **kwargs: Any) -> Any: ...
    else:

        def remote(self, /, *args, **kwargs):
            """Start the call, and return a reference to its result at once."""
            if kwargs or len(args) not in self._signature.counts:
                self._signature.check(self._name, args, kwargs)
            if self._scope is not current.scope:
                self._callee = self._prepare(session.core())
                self._scope = current.scope
            callee = self._callee
            return callee.line.caller.submit(callee, args, kwargs)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"{self._name} is remote; call it as {self._name}.remote(...)")

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in _OF_THIS_PROCESS}
