"""DLRM on Criteo's click logs, through LightningCLI."""
