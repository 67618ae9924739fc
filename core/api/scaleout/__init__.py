"""Working on an array a block at a time: with Dask, and with Apache Beam."""
