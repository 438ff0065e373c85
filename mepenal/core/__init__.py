"""The numerical core, on arrays alone: kernel, families, path, selection and sandwich."""
