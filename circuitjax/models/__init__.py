"""One transformer for every supported family, and its loader."""

import logging

# On its import, transformers would say that without torch "models won't be available". Ours are.
logging.getLogger("transformers").addFilter(lambda x: "PyTorch was not found" not in str(x.msg))
