def scheduler_name(segment, layouts):
    return segment.scheduler


def generate(segment, layouts, target, in_place):
    raise NotImplementedError("codegen is being written")
