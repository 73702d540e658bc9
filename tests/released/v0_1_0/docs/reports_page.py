import jax
import jax.numpy as jnp
import ipusim


def attention(x):
    return jax.nn.softmax(x @ x.T) @ x


x = jax.ShapeDtypeStruct((2048, 64), jnp.float16)
report = ipusim.jit(attention, target="bow").report(x)
print(report)
assert report.fits


assert sum(report.cycles_by("line").values()) == report.cycles


def scores(queries, keys):
    return jax.nn.softmax(queries @ keys.T) @ keys


shapes = [jax.ShapeDtypeStruct((n, 64), jnp.float16) for n in (65536, 8192)]
large = ipusim.jit(scores, batch_argnums=0).report(*shapes)
print(large.overflow_message())
for fix in large.fixes:
    print(fix, fix.fits, fix.peak_tile_bytes, fix.seconds)


report.save("attention.html")
report.save("attention.json")
assert ipusim.Report.load("attention.json") == report
