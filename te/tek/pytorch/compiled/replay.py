from tek.pytorch.compiled.tape import Nested


def run(site, tensors, handles, numbers, sizes):
    tape = Nested(site)
    outputs = tape.forward(tensors, handles, numbers)
    site.check(outputs, sizes)
    return outputs, tape if site.training else None
