"""What every loop needs: settings, the mesh, workdirs, checkpoints and metrics."""
