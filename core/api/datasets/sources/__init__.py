"""The sources of `arrayfs dataset build`: each turns what people have into keyed rows.

The ways in are `detect.open_source` and `handler.open_handler`, and `recipe` for dataset.yaml.
"""
