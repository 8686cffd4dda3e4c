project:
  type: website
  output-dir: _docs

execute:
  enabled: false # pages show the outputs stored in their notebooks

format:
  html:
    theme: default # the named themes fetch web fonts
    css: styles.css
    toc: true
    html-math-method: mathml
    grid:
      sidebar-width: 250px
      body-width: 1000px
      margin-width: 200px

website:
  title: vgosl
  page-navigation: true
  search:
    location: navbar
  navbar:
    background: primary
    left:
      - { text: Guides, href: guides/first_run.ipynb }
      - { text: Results, href: results.qmd }
      - { text: API reference, href: reference.qmd }
  sidebar:
    style: floating
    collapse-level: 2

metadata-files: [sidebar.yml]
