"""The frozen facts that pass between the layers. Nothing here touches the disk."""
