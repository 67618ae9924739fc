"""The flags of `dataset build` that say what to read, and their merging with dataset.yaml.

    @source_flags                      # --from, --file, --link, --key, ... as **flags
    def build(dataset, tags, message, overwrite, **flags):   # None or () where not given
        plan = plan_build(dataset, tags, message, overwrite, flags)   # takes its own out of flags
        source = plan.open(access, warn)      # .rows (blocking generator), .total, .reading.place
        ... plan.dataset, plan.tags, plan.message, plan.overwrite
"""
