"""Takes bookkeeping out of Triton's interpreter, which spends most of its time there. No result changes."""

import dataclasses

import numpy as np
import triton
from triton.language import core, semantic
from triton.runtime import interpreter


def speed_up():
    # What follows patches the interpreter's internals, which another version may arrange otherwise.
    if not triton.__version__.startswith("3.6."):
        return

    # It patches the whole language again for each call of a device function, after the launch has done so.
    patch_language, patched = interpreter._patch_lang, set()
    launch = interpreter.GridExecutor.__call__

    def call(self, *args, **kwargs):
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            patch_language(self.fn)
        return self.rewrite()(*args, **kwargs)

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
    interpreter.GridExecutor.__call__ = launch_afresh

    # It tests each int32 operation for overflow, and ignores the answer.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)

    # It describes the type and shape of every intermediate from scratch.
    _remember(core.block_type, lambda element, shape: (element.name, *map(int, shape)))
    describe = _remember(core.tensor, lambda handle, type: type.name)

    def tensor(self, handle, type):
        describe(self, handle, type)
        self.handle = handle

    core.tensor.__init__ = tensor

    # It derives the types of each broadcast again, one axis at a time.
    derive, types = semantic.TritonSemantic.broadcast_impl_value, {}

    def broadcast(self, lhs, rhs):
        key = (lhs.type.name, rhs.type.name)
        if key in types:
            return _spread(lhs, *types[key][0]), _spread(rhs, *types[key][1])
        results = derive(self, lhs, rhs)
        types[key] = [(result.type, result.handle.data.shape) for result in results]
        return results

    semantic.TritonSemantic.broadcast_impl_value = broadcast


def _spread(tensor, type, shape):
    if tensor.type.name == type.name:
        return tensor
    data = np.empty(shape, tensor.handle.data.dtype)
    data[...] = tensor.handle.data
    return core.tensor(interpreter.TensorHandle(data, tensor.handle.dtype), type)


def _by_name(function):
    known = {}

    def cached(dtype):
        if dtype.name not in known:
            known[dtype.name] = function(dtype)
        return known[dtype.name]

    return cached


def _remember(cls, key_of):
    build, known = cls.__init__, {}

    def init(self, *args):
        key = key_of(*args)
        if key not in known:
            build(self, *args)
            known[key] = dict(self.__dict__)
        self.__dict__.update(known[key])

    cls.__init__ = init
    return init
