"""The launcher's side of a running job: reaching the hosts, and starting workers on them."""
