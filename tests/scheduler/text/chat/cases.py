"""Small templates. What each should give is asked of transformers, be it text or an error."""

# ruff: noqa: E501
VARIABLES = {
    "s": " Héllo, wörld 😀\u2003\n",
    "odd": "a'b\"c\\d\x00\x1f\x7f\x85\xa0\u200b\u2028é😀\U000e0001\b\f\t",
    "xs": [3, 1, 2],
    "d": {"b": 1, "A": [1.5, None, True], "items": {}, "c": {"x": []}},
    "rows": [{"n": "b", "v": 2}, {"n": "A", "v": 2}, {"n": "a", "v": 1, "m": {"k": "z"}}],
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 2 ** 3 ** 2, -2 ** 2, 2 ** -1, +3, - -1, true + true, 1 ~ 2 * 3
7 // 2, -7 // 2, 7 // -2, 7 % -3, -7 % 3, 7.5 // 2, -7.5 % 2, 6.0 % -3
1 / 0
1 % 0
1 + 2 ~ 3
0x1F, 0b11, 0o17, 1_000, 1e3, 1.5E-2, 9223372036854775807
1.0, 1e15, 1e16, 1e-4, 1e-5, 0.1 + 0.2, -0.0, 1e308 * 10, 123456789.125, 1.5e300
1 < 2 < 3, 1 < 2 > 3, 1 == 1.0, true == 1, 'a' < 'é', [1, 2] < [1, 3], (1,) == [1], none == none
1 < 'a'
{'a': 1, 'b': 2} == {'b': 2, 'a': 1}, d != d, nope == nope, nope == none, '' == none
0 or '' or 'x', 1 and [] and 2, not 1 == 2, none or none, not nope
'y' if xs else 'n', 'y' if [] else 'n' if 0 else 'm', ('y' if false) ~ '!'
'ö' in s, 2 in xs, 'b' in d, 'z' not in d, 1 in nope, '' in '', nope in xs, nope in d
1 in 'abc'
'a' in none
'ab' * 2, 2 * 'ab', 'a' * -1, [1] * 3, xs + [4], (1,) + (2,), 'a' 'b' "c"
'a' + 1
'a' + nope
'a' + none
xs + (1,)
'a' ~ none ~ 1.0 ~ [1, 'x'] ~ nope ~ true
'\n\t\\\'\"\x41\u00e9\U0001F600\101\0\q\a'
[odd, "it's", 'say "x"', (), (1,), {}, {1: {2: 3}}, {'a': 1, 'a': 2}, [nope], d]
{[1]: 2}
s[1], s[-3], s[2:5], s[-4:], s[:-3], s[5:2], s[::-1], s[1::3], s[-99:99], s[8:2:-2]
s[99] is defined, s[-99] is defined, s[-17] is defined, s[-18] is defined, ''[0] is defined
xs[0], xs[-1], xs.1, xs[3] is defined, xs[1:], xs[:-1], xs[::-1], xs[::2], xs[5:], xs[-9:9:9]
xs[::0]
tools[1:]
d.b, d['A'][0], d.c.x, d.zz is defined, none.a is defined, xs['a'] is defined, {1: 'a'}[1.0]
d['items'], d.items is callable, {}['items'] is defined, d.get('b'), d.get('z'), d.get('z', 5)
d.keys() | list, d.values() | list, d.items() | list, d | list, d | length, d.copy()
nope.a
nope[0]
d.zz.a
nope()
xs.append(1)
d.update({'a': 1})
xs.index(2), xs.count(1)
s.strip(), s.lstrip(), s.rstrip(), s.strip(' \nH😀\u2003'), s.strip(none), s | trim, 'xax' | trim('x')
s.split(), s.split(','), s.split('l', 1), s.rsplit('l', 1), s.split(none, 1), s.rsplit(none, 1)
''.split(), ''.split(','), ',a,'.split(','), 'aaa'.rsplit('aa'), 'a b'.split(maxsplit=0)
s.split('')
'a\nb\r\nc\rd\u2028\n'.splitlines(), 'a\r\nb'.splitlines(true), ''.splitlines()
s.partition(','), s.rpartition('l'), s.partition('#'), s.rpartition('#')
s.startswith(' H'), s.endswith(('x', '\n')), s.startswith(()), s.removeprefix(' H'), s.removesuffix('\n')
s.find('w'), s.rfind('l'), s.find('#'), s.find('l', 5), s.index('ö'), s.count('l'), s.count('')
s.index('#')
s.replace('l', 'LL'), s.replace('l', '', 1), 'aé'.replace('', '-'), 12 | replace(1, 3)
s.upper(), s.lower(), s.title(), 'hÉ wO'.capitalize(), "it's a-b(c d_e" | title, "it's".title()
'straße ﬁ ǆ'.upper(), 'ΟΔΟΣ İ Σ'.lower(), 'ßa'.capitalize(), 'ǆa'.title(), none | upper
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' '.isspace(), 'a1'.islower(), 'A'.isupper()
'-'.join(['a', 'b']), ''.join(d), xs | join, xs | join(', '), rows | join('/', attribute='n')
'-'.join(xs)
'{} {} {{x}} {k}'.format(1, 'a', k=[2]), '{1}{0}'.format('a', 'b')
'%s %r %d%% %03d %.2f %5.1f' % ('a', 'b', 2.7, 5, 1.005, 2), '%s' % xs, '%s-%s' | format(1, 2)
'%s %s' % 1
s | length, xs | count, nope | length, s | first, s | last, xs | first, [] | last is defined
none | length
xs | reverse | list, s | reverse, 'ab' | list, nope | list, d | first, xs | select | first
nope | default('x'), none | default('x'), '' | d('x', true), nope | default, nope | default(none)
'4' | int, ' -4 ' | int, '4.7' | int, 'x' | int, 'x' | int(7), 4.7 | int, none | int, 'ff' | int(base=16)
'1.5' | float, 2 | float, 'x' | float, true | int, -3 | abs, -1.5 | abs, 1 | string + 'a'
2.5 | round, 2.675 | round(2), 2.1 | round(0, 'ceil'), 2.79 | round(1, 'floor'), 3 | round
xs | sort, xs | sort(reverse=true), ['b', 'A', 'a'] | sort, ['b', 'A', 'a'] | sort(case_sensitive=true)
rows | sort(attribute='v', reverse=true), d | dictsort, {'a': 2, 'b': 1} | dictsort(by='value')
[1, 'a'] | sort
xs | min, xs | max, rows | max(attribute='v'), xs | sum, rows | sum('v', 10), [] | min is defined
['a', 'A', 'b'] | unique | list, ['a', 'A'] | unique(true) | list, rows | unique(attribute='v') | list
rows | map(attribute='n') | map('upper') | list, rows | map(attribute='m', default=0) | list
rows[2:] | map(attribute='m.k') | list, ['a'] | map('replace', 'a', 'b') | list, none | map('trim') | list
xs | select('odd') | list, xs | reject('>', 1) | list, [0, 1, ''] | select | list, none | select | list
rows | selectattr('m') | list, rows | rejectattr('m', 'defined') | list, rows | selectattr('v', 'in', [1]) | list
'true' if [] | select else 'false', d | items | list, nope | items | list
xs | select | length
xs | items | list
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true), 'a\n\nb' | indent('>', blank=true)
[('<a & "b">' | e) ~ '', ('<' | safe + '<') ~ '', ('<' + '<' | safe) ~ '', '<' | safe ~ '<'] | join
d | tojson, odd | tojson, odd | tojson(ensure_ascii=true), (1, 1e16, 1e308 * 10) | tojson
d | tojson(indent=2), d | tojson(indent=0), d | tojson(indent='\t', sort_keys=true)
d | tojson(separators=(',', ':')), {1: 2, none: 3, false: 4, 1.5: 5} | tojson, '<&>' | tojson
nope | tojson
xs | trim(1, 2)
range(3) | list, range(1, 7, 2) | list, range(5, 0, -2) | list, range(-1) | list, range(4)[-1]
range(100001)
dict(z=0, **d), dict(d, **{'b': 2}), xs | sort(**{'reverse': true})
dict(b=0, **d)
dict(**xs)
dict(a=1), dict(d, b=2), dict([('k', 'v')]), namespace({'a': 1}, b=2).a, strftime_now('%Y %%')
4 is even, 4 is odd, 9 is divisibleby 3, 9 is divisibleby(2), 'a' is lower, 'A1' is upper, 1 is in xs
1 is eq 1, 1 is ne(1), 1 is lt 2, 1 is ge 2, true is sameas true, 1 is sameas true, none is not none
tools is none, documents is none, bos_token, eos_token, add_generation_prompt, messages
raise_exception('No ' ~ xs)
""".strip().splitlines()

TYPE_TESTS = [
    f"{{% for v in [nope, none, true, false, 1, 1.0, '', [], (), {{}}, xs | select, range] %}}"
    f"{{{{ v is {name} }}}}{{% endfor %}}"
    for name in (
        *("defined", "undefined", "none", "boolean", "true", "false", "integer", "float"),
        *("number", "string", "mapping", "sequence", "iterable", "callable"),
    )
]

STATEMENTS = [
    "a\n  {% if 1 %}\n  b\n  {% endif %}\n  {{ 1 }}\nc\n\n",
    "a \n {%- if 1 -%} \n b {{- 1 -}} \n {%+ endif +%}\n c {% if 1 %} d{% endif %}",
    " {% if 1 %} {% endif %}|\u2003{{- 1 }}\r\n\t{# c #}\rx {#- c -#} y {#+ c +#}\n",
    "{% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{{ {'a': {'b': 1}} }} { {{ '}} %}' }} }} #}",
    "{% for x in xs %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first }}"
    "{{ loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b') }}{% endfor %}",
    "{% for x in xs if x > 1 %}{{ x, loop.last, loop.length }}{% else %}none{% endfor %}",
    "{% for x in nope %}x{% else %}none{% endfor %}{% for c in 'é😀' %}[{{ c }}]{% endfor %}",
    "{% for x in none %}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{% set p, q = 1, 2 %}{{ p, q }}",
    "{% for a, b in [(1, 2, 3)] %}{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x == 3 %}{% break %}{% endif %}"
    "{% for y in xs %}{{ loop.index }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for x in xs %}{% break %}{% else %}else{% endfor %}",
    "{% set n = namespace(on=true) %}"
    "{% for x in xs if n.on %}{{ x }}{% set n.on = x != 1 %}{% endfor %}",
    "{% set t = 0 %}{% for x in xs %}{% set t = t + x %}{{ t }}{% endfor %}{{ t }}{{ x }}",
    "{% for x in xs %}{{ y }}{% set y = x %}{% endfor %}{% if 1 %}{% set z = 1 %}{% endif %}{{ z }}",
    "{% set a = 'x' ~ 1 %}{% set b = a + 'b' %}{% set c = a + 'c' %}{{ a, b, c, b + b, b }}",
    "{% set d.b = 2 %}",
    "{% set t | upper | trim %} a{% set u = 1 %}{{ u }} {% endset %}[{{ t }}{{ u }}]",
    "{% filter upper | replace('A', 'b') %}a{{ s }}{% endfilter %}",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% endwith %}{{ a, b }}",
    "{% generation %}{% set g = 1 %}a{% endgeneration %}{{ g }}",
    "{% macro m(a, b=a ~ '!') %}{{ a, b, late, x }}{% endmacro %}{% set late = 1 %}"
    "{% for x in [1] %}{{ m(1) }}{{ m(b=2, a=3) }}{{ m() | length }}{% endfor %}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(20) }}",
    "{% macro a(x) %}{% macro b() %}{{ x }}{% endmacro %}{{ b() }}{% endmacro %}{{ a(1) }}",
    "{% macro m(n) %}{% set n.v = 2 %}{% endmacro %}{% set n = namespace() %}{{ m(n) }}{{ n.v }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(b=2) }}",
    "{% macro m(t) %}<{{ t }}{{ caller(2) }}>{% endmacro %}{% call(v) m(1) %}{{ v }}{% endcall %}",
    "{% if 1 %}",
    "{% endif %}",
    "{{ 1 + }}",
    "{{ 'a }}",
    "{% break %}",
]

SNIPPETS = [f"{{{{ {expression} }}}}" for expression in EXPRESSIONS] + TYPE_TESTS + STATEMENTS
