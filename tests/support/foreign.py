"""An array of a library that the package has never heard of."""

from cupy_rmsnorm._arrays import dlpack


class Foreign:
    """Some library's array, which offers nothing but DLPack."""

    def __init__(self, array, versioned=True, byte_offset=0):
        self.array, self.versioned, self.byte_offset = array, versioned, byte_offset

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None, **newer):
        if newer and not self.versioned:
            raise TypeError("unexpected keyword argument")
        capsule = self.array.__dlpack__(stream=stream, **newer)
        if self.byte_offset:  # the same address, split in two
            tensor = dlpack._Versioned.from_address(dlpack._pointer_of(capsule, b"dltensor_versioned")).tensor
            tensor.data, tensor.byte_offset = tensor.data - self.byte_offset, self.byte_offset
        return capsule
