"""How the nodes of a job find each other and agree on its attempts. The lead and the member use no sockets."""
