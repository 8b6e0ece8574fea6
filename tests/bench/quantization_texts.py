"""The texts on which quantization_accuracy compares formats.

A model wrote them for that benchmark. The policy of --quantization was tuned on other texts, and
must not be tuned on these.
"""

# Questions and their answers, which go through the model's chat template.
CHATS = [
    (
        "My bread keeps coming out dense. What am I doing wrong?",
        "Dense bread usually means that the dough has not risen enough. First check your yeast: "
        "stir a spoonful into warm water with a pinch of sugar, and wait ten minutes. If it does "
        "not foam, buy a new packet. Next, look at the flour. Scooping it with a cup packs it "
        "down, so you may be adding a fifth more than the recipe intends; a kitchen scale solves "
        "that.\n\nKnead until you can stretch a piece thin enough to see light through it. Then go "
        "by the dough and not by the clock, because a cold kitchen can double the time that it "
        "needs. It is ready when a gentle poke springs back slowly and leaves a small dent. "
        "Finally, let the loaf cool before you slice it, or the inside will turn gummy.",
    ),
    (
        "A train leaves at 9:40 and travels 210 km at 84 km/h. It then waits for 15 minutes and "
        "goes 60 km more at 90 km/h. When does it arrive?",
        "Work out each part of the journey separately.\n\n1. The first leg takes 210 / 84 = 2.5 "
        "hours, which is 2 hours and 30 minutes. The train stops at 12:10.\n2. It waits for 15 "
        "minutes, so it sets off again at 12:25.\n3. The second leg takes 60 / 90 = 2/3 of an "
        "hour, which is 40 minutes.\n\nAdding 40 minutes to 12:25 gives 13:05. The train arrives "
        "at five past one in the afternoon.",
    ),
    (
        "Write a JavaScript function that counts how often each word occurs in a string.",
        "```javascript\nfunction countWords(text) {\n  const counts = new Map();\n"
        "  for (const word of text.toLowerCase().split(/\\W+/)) {\n"
        "    if (word === '') continue;\n    counts.set(word, (counts.get(word) || 0) + 1);\n"
        "  }\n  return counts;\n}\n\nconsole.log(countWords('The cat saw the other cat.'));\n```"
        "\n\nThe function lowers the case of the text and splits it wherever there is no letter or "
        "digit. A `Map` is safer than a plain object here, because a word such as `constructor` "
        "would otherwise collide with an inherited property.",
    ),
]

PROSE = [
    "Rivers shape the land in three ways: they wear it down, they carry the pieces, and they drop "
    "them somewhere else. Near its source a river is steep and narrow, and most of its energy goes "
    "into cutting downwards, which leaves a valley in the shape of a V. Lower down, the slope is "
    "gentler and the water swings from side to side. It runs fastest on the outside of each bend, "
    "where it undercuts the bank, and slowest on the inside, where sand and gravel settle. Over "
    "centuries the bends grow until two of them meet, and a flood takes the shorter path. The "
    "abandoned loop is called an oxbow lake. Where the river reaches the sea it slows almost to a "
    "stop, and the finest mud sinks to form a delta. Some of the oldest farming societies grew up "
    "on such ground, since every flood renewed the soil.",
    "Marta had missed the last bus, and the only light in the village came from the bakery. She "
    "knocked twice. An old man with flour up to his elbows opened the door and looked at her wet "
    'coat for a long moment.\n\n"We open at six," he said.\n\n"I know. I was hoping that you had a '
    'telephone."\n\nHe had, but the storm had brought the line down, so he gave her a stool by the '
    "oven and a cup of coffee instead. She meant to stay only until the rain stopped. By three in "
    "the morning she had learned to shape rolls, and had told him things about her brother that "
    "she had never said aloud to anyone.",
    "The council voted on Tuesday by seven to four to replace the town's oldest water main, at a "
    "cost of $3.2 million. The pipe, laid in 1931, has burst eleven times in the past five years. "
    "Work will begin in April and is expected to close Mill Street for most of the summer. Shop "
    "owners have asked for compensation, and the mayor said that a decision would be made next "
    "month.",
]
