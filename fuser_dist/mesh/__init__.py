"""Device meshes, parallel types, and who owns which elements of a tensor."""
