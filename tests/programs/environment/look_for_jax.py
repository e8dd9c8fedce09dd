import importlib.util
import os

importlib.util.find_spec("jax")
print([name for name in os.environ if name.startswith(("OMPI_COMM", "OMPI_MCA_orte"))])
