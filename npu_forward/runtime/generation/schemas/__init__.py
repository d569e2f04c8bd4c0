"""From a JSON schema to grammar rules, safely."""
