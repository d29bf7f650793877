"""Reading published weights, in the forms that they are stored in."""
