"""LiteRT's Python interface over clinfer: `from clinfer.compat.litert import Interpreter`. See docs/compat.md."""

from clinfer.compat.litert.delegates import Delegate, load_delegate
from clinfer.compat.litert.interpreter import Interpreter, OpResolverType, SignatureRunner

__all__ = ["Delegate", "Interpreter", "OpResolverType", "SignatureRunner", "load_delegate"]
