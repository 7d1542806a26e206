"""A trained model: `Classifier`, its saved form, its export and its output writers."""
