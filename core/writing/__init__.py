"""Writing and resizing arrays, for no format in particular.

A write goes down through the views as a `Patch` and is cut into edits of chunks. Each stored object
is then replaced once, on condition that it still has the generation that was read. A format takes
part by supplying an `ArrayWriter`.
"""
