"""Planning every model of a gateway on one stock of GPUs, and writing what deploys a plan."""
