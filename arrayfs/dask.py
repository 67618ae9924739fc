"""Dask arrays from and to arrayfs. Needs `arrayfs[dask]`."""

from arrayfs.core.api.arrays.with_dask import store as store

__all__ = ["store"]
