"""The sources of `arrayfs dataset build`: each turns what people have into keyed rows.

The way in is `opening.open_source(location, options, access, warn) -> source.Source`, which blocks.
`recipe.read_recipe` reads a dataset.yaml.
"""
