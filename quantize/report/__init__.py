"""What people read: tables on the terminal, report.html and the model card."""
