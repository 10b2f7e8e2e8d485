"""Making a failing listing as short as it can be while it still fails."""

from tests.fuzz.listing import Input, Line, names_in, without_dead_lines


def _shorter_lines(lines, visible):
    """Each way to drop one line at any depth, as (lines, the values that become inputs)."""
    visible = dict(visible)
    for n, line in enumerate(lines):
        before, after = lines[:n], lines[n + 1 :]
        yield before + after, line.targets
        for name in names_in(line.text) if not line.bodies and line.text not in visible else ():
            if visible[name][1:] == line.targets[0][1:]:
                yield (*before, Line(line.targets, name), *after), ()
        for k, body in enumerate(line.bodies):
            inside = visible | {x.name: x for x in body.parameters}
            for shorter, freed in _shorter_lines(body.lines, inside):
                bodies = (*line.bodies[:k], body._replace(lines=shorter), *line.bodies[k + 1 :])
                yield (*before, line._replace(bodies=bodies), *after), freed
        visible |= {x.name: x for x in line.targets}


def _candidates(listing):
    inputs, lines, results = listing
    for value in (target for line in lines for target in line.targets):
        if len(without_dead_lines(smaller := listing._replace(results=(value,))).lines) < len(
            lines
        ):
            yield smaller
    for n in range(len(results) if len(results) > 1 else 0):
        yield listing._replace(results=results[:n] + results[n + 1 :])
    for shorter, freed in _shorter_lines(lines, {x.value.name: x.value for x in inputs}):
        for flavour in ("plain", "edges") if freed else ("plain",):
            added = tuple(Input(value, flavour) for value in freed)
            yield listing._replace(inputs=inputs + added, lines=shorter)
    for n, x in enumerate(inputs):
        for plainer in x._replace(flavour="plain"), x._replace(passing="argument"):
            if plainer != x:
                yield listing._replace(inputs=(*inputs[:n], plainer, *inputs[n + 1 :]))


def shrink(listing, fails, most_trials=200):
    """`fails(listing)` says whether a listing still shows the fault."""
    tried = set()
    while True:
        for candidate in map(without_dead_lines, _candidates(listing)):
            if candidate not in tried and len(tried) < most_trials:
                tried.add(candidate)
                if fails(candidate):
                    listing = candidate
                    break
        else:
            return listing
