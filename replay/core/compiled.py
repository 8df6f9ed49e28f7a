"""How numba compiles the simulator and the prefix tree, and where the machine code is kept."""

import hashlib
import logging
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, cgutils, codegen, compiler, types
from numba.core.datamodel import models, register_default
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, register_jitable

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

# Compiled code here allocates nothing, so reference counting, which would dominate its time, is off.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}


@cache
def _cache_folder(package: Path) -> Path | None:
    """Named for the content of every source file, since numba misses a change in a callee's file."""
    sources = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(package.glob("*.py"))])
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        base = Path(os.environ.get("NUMBA_CACHE_DIR") or home / "tracefit" / "numba")
        folder = base / hashlib.sha256(sources).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


class _Linked(codegen.JITCodeLibrary):  # type: ignore[misc]
    """An entry point with all that it calls, optimised in one pass.

    numba would make three, of which two serve to remove reference counting.
    """

    _linking_libraries: list[Any]

    def add_linking_library(self, library: Any) -> None:
        """Each goes after all of its callers, since the linker takes only what is called so far."""
        for each in (library, *(library._linking_libraries if isinstance(library, _Unlinked) else ())):
            self._linking_libraries = [
                *(other for other in self._linking_libraries if other is not each),
                each,
            ]

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        builder = self._codegen._pass_builder(opt=2)
        builder.getModulePassManager().run(self._final_module, builder)


class _Unlinked(_Linked):
    """A function that becomes machine code only within an entry point.

    numba would link, optimise and assemble it, with all that it calls, and then do the same for each caller.
    """

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        """numba asks it to give the machine code its environment, which only Python objects need."""
        return SimpleNamespace(set_env=lambda name, env: None)


class _Compiler(compiler.Compiler):  # type: ignore[misc]
    def compile_extra(self, func: Any) -> Any:
        kind = _Unlinked if self.state.flags.no_cpython_wrapper else _Linked
        self.state.library = kind(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """numba would first import all that it can compile, SciPy too, which takes most of a second."""
        loaded = self._load_overload(sig, target_context)
        if loaded is None:
            _announce()
        return loaded


@cache
def _announce() -> None:
    log.info("Compiling the simulator for this machine, which takes about 15 s. Later commands reuse it.")


def _internal(function: Function, **options: bool | str) -> Function:
    """Compiled once: numba would make a copy for each width of integer and each constant that is passed."""
    dispatcher = numba.njit(no_cpython_wrapper=True, pipeline_class=_Compiler, **options, **_OPTIONS)(
        function
    )
    resolve = dispatcher.get_call_template

    def widened(kind: Any) -> Any:
        return numba.int64 if isinstance(kind, numba.types.Integer) else numba.types.unliteral(kind)

    dispatcher.get_call_template = lambda args, kws: resolve([*map(widened, args)], kws)
    return cast(Function, dispatcher)


def compiled(function: Function) -> Function:
    """For a function that only compiled code calls."""
    return _internal(function)


def inlined(function: Function) -> Function:
    """The same, for one so small or so hot that passing the state to it would cost more than its work."""
    return _internal(function, forceinline=True)


def shared(function: Function) -> Function:
    """For plain arithmetic that compiled code calls, and that Python runs as it is written."""
    return cast(Function, register_jitable(_nrt=False, error_model="numpy")(function))


def entry_point(function: Function) -> Function:
    """For a function that Python calls. It is cached on disk with all that it calls, and frees the GIL."""
    folder, usual = _cache_folder(Path(function.__code__.co_filename).parent), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        dispatcher = numba.njit(nogil=True, pipeline_class=_Compiler, **_OPTIONS)(function)
        if folder:
            dispatcher._cache = _Cache(function)
        return cast(Function, dispatcher)
    finally:
        numba.config.CACHE_DIR = usual


Tuple = TypeVar("Tuple")


class _Reference(types.Type):
    """A named tuple of arrays, passed as one pointer.

    numba passes it as some eighty words, which costs more, to compile and to run, than most functions' work.
    """

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"Reference({target})")


class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        return reference.target[reference.target.fields.index(name)]


def _load_field(context: Any, builder: Any, reference: _Reference, address: Any, name: str) -> Any:
    pointer = builder.bitcast(address, context.get_value_type(reference.target).as_pointer())
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, reference.target.fields.index(name)))


def _refer(_: Any, target: Any) -> Any:
    def on_the_stack(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, args[0]), cgutils.voidptr_t)

    return _Reference(target)(target), on_the_stack


register_default(_Reference)(models.OpaqueModel)
infer_getattr(_Fields)
lower_getattr_generic(_Reference)(_load_field)

# For entry points. The result has the tuple's fields, and is valid until the caller returns.
by_reference = cast(Callable[[Tuple], Tuple], intrinsic(_refer))
