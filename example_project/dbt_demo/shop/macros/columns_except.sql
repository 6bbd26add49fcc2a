{% macro columns_except(relation, hidden) %}
    {%- for column in adapter.get_columns_in_relation(relation) if column.name not in hidden -%}
        {{ column.name }}{{ ", " if not loop.last }}
    {%- endfor -%}
{% endmacro %}
