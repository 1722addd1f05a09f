"""What follows a GroupNorm."""

import functools
from collections.abc import Iterator

from torch.fx import Node, Proxy

from ..operations import name_of
from ..rewrite import Rewrite
from ..site import Site
from ..values import is_tensor, value
from ..walking import is_cast, sole_user, trail, unwidened

ACTIVATIONS = {"silu": "SiLU", "relu": "ReLU"}  # those that the kernels have, and what the report calls them


def group_norms_activation(site: Site) -> Iterator[Rewrite]:
    """silu(norm(x))   ->   norm(x, post_activation="silu"), and likewise for relu

    Casts may come before, between and after.
    """
    between = trail(site.y, is_cast)
    activation = sole_user(between[-1])
    what = ACTIVATIONS.get(name := name_of(activation).rstrip("_"))
    if not (site.call.options.groups and not site.call.folded and activation and what):
        return
    (x, widening), casts = unwidened(site.x), trail(activation, is_cast)
    call = site.call.with_tensors(x=x).giving(casts[-1]).with_options(post_activation=name)
    # Eager code rounds the norm before the activation, which matters only if it has 16 bits.
    call = call.with_options(stepwise=value(between[-1]).dtype.itemsize == 2)
    old = [*widening, site.node, *between, *casts]
    yield Rewrite(what, call.place, old, [casts[-1]], lambda: [call.emit(what)[0]])


def layout_for_convolution(site: Site) -> Iterator[Rewrite]:
    """conv(norm(x).contiguous())   ->   conv(norm(x)), where x and the convolution's weight are channels last

    The convolution would only turn it back, and its result is channels last either way.
    """
    reader = sole_user(site.y)
    if not (site.call.options.groups and reader and name_of(reader) in ("conv2d", "conv3d") and reader.args[1:]):
        return
    weight, order = reader.args[1], value(site.x).order
    if reader.args[0] is site.y and is_tensor(weight) and value(weight).order == order != value(site.y).order:
        build = functools.partial(_laid_out_as, site, site.x)
        yield Rewrite("its layout", site.call.place, site.nodes, [site.y], build, keeps_layout=False)


def _laid_out_as(site: Site, like: Node) -> list[Proxy]:
    return [site.call.with_options(y_order=value(like).order).emit("the layout of the convolution after it")[0]]
