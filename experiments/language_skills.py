"""The skill study of "Unveiling Language Skills under Faithful Circuits", from a flag file.

python experiments/language_skills.py --flagfile=experiments/flags/language_skills_laptop.flags
"""

from circuitjax.cli import binary, skills

if __name__ == "__main__":
    binary.run(__doc__, skills.define, skills.run)
