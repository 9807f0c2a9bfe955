"""The Jinja template of the report's page. It escapes every value, and has no script."""

PAGE = """<title>rl4reason report</title>
<style>
  body { font: 15px/1.4 system-ui, sans-serif; max-width: 1150px; margin: 2em auto; padding: 0 1em }
  table { border-collapse: collapse; width: 100%; margin-bottom: .6em }
  th, td { text-align: left; vertical-align: top; padding: .3em .6em; border-top: 1px solid #ddd }
  td { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 4em }
  summary { cursor: pointer; padding: .2em 0; overflow-wrap: anywhere }
  details details, details table, details p { margin-left: 1em }
  details table { width: calc(100% - 1em) }
  td div { max-height: 20em; overflow-y: auto }
  img { max-width: 100% }
  nav a { margin-right: 1em }
  .figures td + td, .figure { white-space: pre; overflow-wrap: normal }
  .note { color: #555 }
  .alert { background: #fdf0ee; border-left: 4px solid #c0392b; padding: .1em 1em; margin: 1em 0 }
  .given { background: #e8eefb }
  .up { color: #17703a } .down { color: #b0301f }
</style>
{% macro table(rows, class="") -%}
<table class="{{ class }}">
<tr>{% for name in rows[0] %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row.values() %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table>
{%- endmacro %}
{% macro number(x, form="%.3g") %}{{ "\u2013" if x is none else form % x }}{% endmacro %}
{% macro listing(title, found) -%}
<details><summary>{{ title }}: {{ found.total }}</summary>
{% if found.rows %}{{ table(found.rows) }}{% endif %}
{% if found.total > found.rows|length %}
<p class="note">These are the first {{ found.rows|length }}.</p>{% endif %}
</details>
{%- endmacro %}
{% macro response(row) -%}
{% if row.turns %}{% for turn in row.turns %}{{ turn.text }}
{% if turn.reply %}<span class="given">{{ turn.reply }}</span>
{% endif %}{% endfor %}
{%- elif row.prefix and row.response.startswith(row.prefix) -%}
<span class="given">{{ row.prefix }}</span>{{ row.response[row.prefix|length:] }}
{%- else %}{{ row.response }}{% endif %}
{%- endmacro %}
{% macro group(x) -%}
<details><summary>{{ x.question|truncate(120) }} <span class="note">&middot; mean reward
{{ number(x.reward) }}{{ ", not trained on" if x.trained is false }}</span></summary>
<table><tr><th>Question</th><td colspan="6">{{ x.asked or x.question }}</td></tr>
<tr><th>Answer</th><td colspan="6">{{ x.answer }} <span class="note">(problem
{{- " " ~ x.problem_id }})</span></td></tr>
<tr><th>Reward</th><th>Advantage</th><th>Terms</th><th>Tokens</th><th>Revealed</th><th>Finish</th>
<th style="width: 50%">Response</th></tr>
{% for row in x.rollouts -%}
<tr><td>{{ number(row.reward) }}</td>
<td{% if row.advantage %} class="{{ "up" if row.advantage > 0 else "down" }}"{% endif %}>
{{- number(row.advantage, "%+.2f") }}</td><td class="figure">
{%- for name, value in row.terms.items() %}{{ name|truncate(30) }} {{ number(value) }}
{% endfor %}</td><td>{{ number(row.tokens, "%d") }}</td><td>{{ row.revealed }}</td>
<td class="figure">{{ row.finish }}</td><td><div>{{ response(row) }}</div></td></tr>
{% endfor %}</table>
{% if x.size > x.rollouts|length %}
<p class="note">These are {{ x.rollouts|length }} of {{ x.size }}, spread by reward.</p>{% endif %}
</details>
{%- endmacro %}

<h1>Runs compared</h1>
<nav><a href="#results">Results</a>{% if picture %}<a href="#curves">Curves</a>{% endif %}
{% if browsed %}<a href="#problems">Problems</a><a href="#groups">Groups by step</a>{% endif %}
</nav>
{% for alert in alerts %}<div class="alert">
<p><strong>{{ alert.run }}: the training reward rose while the held-out {{ alert.metric }}
fell.</strong> {{ alert.text }}</p>
{% if alert.terms %}{{ table(alert.terms, "figures") }}{% endif %}</div>
{% endfor %}

<h2 id="results">Results</h2>
{% if results %}<p class="note">Rates are in percent. A cell has the mean &plusmn; the standard
deviation over seeds, and the 95% interval of that mean.</p>
{{ table(results, "figures") }}{% else %}<p>No run has a held-out evaluation.</p>{% endif %}
{% for note in protocol_notes %}<p><strong>{{ note }}</strong></p>{% endfor %}
{% if comparisons %}<h3>Paired differences from {{ baseline }}</h3>
<p class="note">A test that covers problems alone says nothing about other seeds.</p>
{{ table(comparisons, "figures") }}{% endif %}
{% if costs %}<h3>Training</h3>
<p class="note">Each figure is the mean over seeds, with the lowest and the highest.</p>
{{ table(costs, "figures") }}{% endif %}
{% if differences %}<h3>Settings that differ</h3>{{ table(differences) }}{% endif %}

{% if picture %}<h2 id="curves">Curves</h2>
<p class="note">A bold line is the mean of the faint ones, which are seeds. A dotted line marks the
start of a stage or a fork.</p>
<img alt="Each metric as training went on" src="data:image/png;base64,{{ picture }}">{% endif %}

{% if browsed %}<h2 id="problems">Problems</h2>
{% for run in browsed %}
<h3>{{ run.name }} <span class="note">&middot; seed {{ run.seed }}</span></h3>
{% if run.attempted %}
{{ listing("Never solved unaided in training, of %d drawn" % run.attempted, run.unsolved) }}
{% endif %}
{% for title, found in run.held_out.items() %}{{ listing(title, found) }}{% endfor %}
{% endfor %}
<h2 id="groups">Groups by step</h2>
<p class="note">This is an even sample. <code>rl4reason rollouts</code> prints all that are stored.
Text with a <span class="given">blue background</span> came from an expert or a tool.</p>
{% for run in browsed if run.steps.rows %}<details{{ " open" if loop.first }}><summary>
<strong>{{ run.name }}</strong> <span class="note">&middot; seed {{ run.seed }},
{{ run.steps.rows|length }} of {{ run.steps.total }} stored steps</span></summary>
{% for step in run.steps.rows %}<details><summary>Step {{ step.step }} <span class="note">&middot;
mean reward {{ number(step.reward) }}, {{ step.groups|length }} of {{ step.size }} groups</span>
</summary>{% for x in step.groups %}{{ group(x) }}{% endfor %}</details>
{% endfor %}</details>
{% endfor %}{% endif %}
"""
