"""What clinfer does beyond the OpenCL specification, one quirk a file. docs/quirks.md describes them."""
