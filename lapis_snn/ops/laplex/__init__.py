"""Products with the Laplace kernel ``K_ij = exp(-|a_i - b_j| / temperature)``.

``reference``, ``scan``, ``cpu`` and ``accelerator`` each have ``product(x, a, b, temperature)``,
which maps ``[rows, k]`` to ``[rows, n]``. The temperature is a tensor without dimensions.
``cpu_layer`` runs all kernels of a layer at once, and ``forms`` says when that is quickest.
"""

# In temperatures. exp(-FAR) is 0 even in float64, so capping a distance here changes no value,
# and keeps ``distance * exp(-distance)`` in the gradients from becoming ``inf * 0``.
FAR = 750.0
