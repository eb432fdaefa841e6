"""Finds an OpenCL device that can really build a kernel. As a script, exits 1 if there is none."""


def working_context():
    try:
        import pyopencl as cl

        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except Exception:  # no pyopencl, or no driver
        return None
    for device in devices:
        try:
            context = cl.Context([device])
            cl.Program(context, "__kernel void probe(__global int *a) { a[0] = 1; }").build()
        except cl.Error:  # an old PoCL does not know a new processor
            continue
        return context
    return None


if __name__ == "__main__":
    raise SystemExit(working_context() is None)
