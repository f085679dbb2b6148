"""Contexts shared with OpenGL."""

from clinfer.errors import DeviceError, OptionError
from clinfer.opencl.device import Device

# From the Khronos headers: pyopencl names them only when it was built with OpenGL.
_CONTEXT_PLATFORM, _GL_CONTEXT, _EGL_DISPLAY = 0x1084, 0x2008, 0x2009


def egl_properties(device: Device, egl_context: int, egl_display: int) -> list[int]:
    """The zero-terminated properties of a context that shares objects with an EGL context."""
    if not device.supports("cl_khr_gl_sharing"):
        raise DeviceError(f"{device} cannot share a context with OpenGL: it lacks cl_khr_gl_sharing")
    if not all(isinstance(handle, int) and handle > 0 for handle in (egl_context, egl_display)):
        raise OptionError("sharing with OpenGL needs the addresses of an EGL context and of its display")
    return [_GL_CONTEXT, egl_context, _EGL_DISPLAY, egl_display, _CONTEXT_PLATFORM, device.handle.platform.int_ptr, 0]
